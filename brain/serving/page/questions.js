// The cards on which a reviewer acts: one for each question, and one for a run that has gone wrong.
//
// The rule: a decision lands only on what the reviewer has seen. A card is made once, for one
// question's id, and stays in its place when that is decided. And for a moment after anything has
// appeared or moved, no button decides.

const SETTLE_MS = 700;
let settledAt = 0;

const isSettled = () => performance.now() >= settledAt;

function unsettle() {
  settledAt = performance.now() + SETTLE_MS;
  const mark = () => document.querySelectorAll(".decides").forEach((each) => (each.ariaDisabled = !isSettled()));
  mark();
  setTimeout(mark, SETTLE_MS + 20);
}

const cardSizes = new ResizeObserver((changes) => {
  // A box that grows as it is typed in is no surprise.
  const isTypedIn = (card) => document.activeElement.matches("textarea") && card.contains(document.activeElement);
  if (!changes.every((change) => isTypedIn(change.target))) unsettle();
});

const fieldList = (fields) =>
  make("dl", {}, fields.flatMap((field) => [make("dt.text", {}, field.name), make(`dd.text.${field.is_text ? "" : "json"}`, {}, field.value)]));

const draftOf = (question) => (question.fields.length ? fieldList(question.fields) : question.draft && make("pre.text", {}, question.draft));

// What a card can do. Its pane gives it `send(path, fields)`, which posts those JSON texts, with the reviewer's name.
class Card {
  constructor(colour, head) {
    this.controls = make("div", { tabIndex: -1 });
    this.problem = make("p.problem", { role: "alert" });
    this.element = make(`article.card.${colour}`, { tabIndex: -1 }, head, this.controls, this.problem);
  }

  button(label, look, work) {
    return make(`button.${look}`, { type: "button", onclick: work }, label);
  }

  // `decide` gives the arguments of `send`, or raises what is wrong with the reviewer's input.
  decider(label, look, decide) {
    const onclick = async (event) => {
      if (!isSettled() || event.detail > 1 || this.isSending) return;
      this.isSending = true;
      this.problem.textContent = "";
      unsettle();
      try {
        await this.send(...decide());
      } catch (error) {
        if (!this.isClosed) this.problem.textContent = visible(error.message);
        else if (error.status) this.problem.textContent = "Your decision came too late, and does not count.";
      } finally {
        this.isSending = false;
      }
    };
    const onkeydown = (event) => !event.repeat; // a key that is held down decides nothing
    return make(`button.decides.${look}`, { type: "button", onclick, onkeydown, ariaDisabled: true }, label);
  }

  show(content, shouldFocus) {
    this.problem.textContent = "";
    this.controls.replaceChildren(content);
    unsettle();
    if (shouldFocus) (this.controls.querySelector("textarea") ?? this.controls).focus();
  }

  // A second step, with a way back that keeps what was typed in it.
  step(parts, label, look, decide) {
    const back = this.first && this.button("Back", "quiet", () => this.show(this.first, true));
    const decider = this.decider(label, look, decide);
    const onkeydown = (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) decider.click();
    };
    return make("form", { onkeydown }, parts, make("div.buttons", {}, decider, back));
  }

  opener(label, look, makeStep) {
    let made;
    const step = () => (made ??= makeStep());
    return Object.assign(this.button(label, look, () => this.show(step(), true)), { step });
  }
}

function textBox(label, value = "", look = "") {
  const box = make(`textarea.${look}`, { value, rows: Math.min(value.split("\n").length, 16) });
  box.first = box.value; // which is `value`, but with other line ends
  return [make("label", {}, make("span.text", {}, label), box), box];
}

function filledIn(box) {
  if (!box.value.trim()) throw new Error("Write something first. An answer cannot be taken back.");
  return JSON.stringify(box.value);
}

// A decision is put together as JSON text, so that no long number in it is rounded.
const objectText = (pairs) => `{${pairs.map(([name, json]) => `${JSON.stringify(name)}: ${json}`).join(", ")}}`;

function checkedJson(name, text) {
  try {
    JSON.parse(text);
  } catch {
    throw new Error(`${name} is not valid. Write a number like 12.5, true or false, or other JSON.`);
  }
  return text;
}

const LABELS = { always: "Always allow", retry: "Try it again", done: "It took effect", nothing: "Nothing to undo" };

class QuestionCard extends Card {
  constructor(question) {
    const deadline = make("p.soft", { hidden: !question.expires_at });
    // A tool's question may open with a warning, or with why an edit was not used.
    const start = Math.max(0, question.tool ? question.question.indexOf(`Allow ${question.tool}(`) : 0);
    const warning = start && make("p.text.warning", {}, question.question.slice(0, start).trim());
    const files = question.files.length && fileButtons(question.files);
    const head = [warning, make("h3.text", {}, question.question.slice(start)), draftOf(question), files, deadline];
    super(question.is_outcome ? "warn" : "asks", head);
    Object.assign(this, { question, deadline });
    const buttons = question.choices?.map(([name, field]) => this.choice(name, field));
    if (buttons) this.first = make("div.buttons", {}, buttons);
    // After an edit that did not fit, the reviewer goes on with that, and not with the first draft.
    const edit = question.refused_edit && buttons[question.choices.findIndex(([name]) => name === "edit")];
    this.show(edit?.step?.() ?? this.first ?? this.freeAnswer());
  }

  answer(json) {
    return ["answers", [["answers", objectText([[this.question.id, json]])]]];
  }

  freeAnswer() {
    const [label, box] = textBox("Your answer");
    return this.step([label], "Send", "primary", () => this.answer(filledIn(box)));
  }

  choice(name, field) {
    const { question } = this;
    const isOurs = question.tool || question.is_outcome;
    const label = (isOurs && LABELS[name]) || capital(name);
    const decide = (...more) => this.answer(objectText([["decision", JSON.stringify(name)], ...more]));
    const confirm = (text, action) => () => this.step([make("p.text", {}, text)], action, "danger", decide);
    if (field === "arguments") return this.opener(label, "", () => this.editor(decide));
    if (field) return this.opener(label, "", () => this.writer(name, field, decide));
    if (name === "reject") return this.opener(label, "danger", () => this.rejection(decide));
    if (name === "always" && question.tool) {
      const text = `This approves this call, and every later call of ${question.tool} in this run, whatever its arguments. Nobody is asked about those.`;
      return this.opener(label, "", confirm(text, "Allow all of them"));
    }
    if (name === "retry" && question.is_outcome) {
      return this.opener(label, "", confirm("If it did take effect, it will happen twice.", "It did not: do it now"));
    }
    return this.decider(label, name === "approve" ? "primary" : "", decide);
  }

  rejection(decide) {
    const [label, box] = textBox("Reason (optional)");
    const reason = () => (box.value.trim() ? [["text", JSON.stringify(box.value)]] : []);
    return this.step([label], "Send the rejection", "danger", () => decide(...reason()));
  }

  writer(name, field, decide) {
    const about = this.question.is_outcome ? "What did it give? The run goes on with this." : capital(field);
    const [label, box] = textBox(about, name === "edit" ? this.question.draft : "");
    if (name === "edit" && this.question.refused_edit) box.value = this.question.refused_edit.text;
    return this.step([label], "Send", "primary", () => decide([field, filledIn(box)]));
  }

  // A tool keeps the arguments that are not sent, so only the changed ones are.
  editor(decide) {
    const { fields, tool } = this.question;
    const boxes = fields.map((field) => [field, ...textBox(field.name, field.value, field.is_text ? "" : "json")]);
    for (const [field, , box] of boxes) {
      box.value = this.question.refused_edit?.changes.find((each) => each.name === field.name)?.value ?? box.value;
      // In a value of one line, a line break would not be seen. Shift and Enter still gives one.
      if (box.rows === 1) box.onkeydown = (event) => event.key !== "Enter" || event.shiftKey;
    }
    const edited = () => {
      const sent = boxes.filter(([, , box]) => !tool || box.value !== box.first);
      if (tool && !sent.length) throw new Error("Nothing is changed. Go back to approve it as it is.");
      const typed = (field, box) => (box.value === box.first ? field.value : box.value);
      const json = (field, box) => (field.is_text ? JSON.stringify(typed(field, box)) : checkedJson(field.name, box.value));
      return objectText(sent.map(([field, , box]) => [field.name, json(field, box)]));
    };
    const labels = boxes.map(([, label]) => label);
    return this.step(labels, "Approve with changes", "primary", () => decide(["arguments", edited()]));
  }

  // `now` is by the server's clock.
  tick(now) {
    const end = this.question.expires_at;
    if (!end || this.isClosed) return;
    const then = visible(whatCounts(this.question));
    if (end > now) this.deadline.textContent = `Expires in ${lasting(end - now)}, on ${dated(end)}. Then ${then}.`;
    else {
      this.deadline.textContent = `It expired on ${dated(end)}, so ${then}.`;
      this.close([badge(["Expired", "warn"])], "warn");
    }
  }

  // What was typed and not sent stays, to be read or copied. It keeps the focus, and so the keys.
  close(verdict, colour, isOwn = false) {
    const focused = this.element.contains(document.activeElement) && document.activeElement;
    const typed = [...this.controls.querySelectorAll("textarea")].filter((box) => box.value !== box.first);
    this.unsent = isOwn ? [] : typed.map((box) => Object.assign(box, { readOnly: true }));
    this.isClosed = true;
    this.element.className = `card ${colour}`;
    this.problem.textContent = "";
    const kept = this.unsent.map((box) => make("label.soft", {}, "Not sent", box));
    this.controls.replaceChildren(make("div.verdict", { role: "status" }, verdict), ...kept);
    if (focused) (focused.isConnected ? focused : this.controls).focus({ preventScroll: true });
  }

  closeAs(decision) {
    const text = JSON.stringify(decision ?? null);
    if (this.decision === text) return;
    this.decision = text;
    if (!decision) return this.close([make("span.soft", {}, "This question is no longer open.")], "");
    this.deadline.hidden = true;
    const isOwn = decision.by === $("#by").value.trim() && !decision.has_expired;
    this.close([...verdictOf(decision), ...detailsOf(decision)], wordOf(decision)[1], isOwn);
  }
}

const whatCounts = (question) => (question.default ? `its default, ${question.default}, counts` : "it counts as rejected");

function wordOf(decision) {
  if (decision.was_refused) return ["Edit not used", "bad"];
  return wordFor(CHOICES, decision.has_expired ? "expired" : decision.choice || "answer");
}

function verdictOf(decision) {
  const who = decision.choice === "undelivered" ? "" : `by ${decision.by ?? "someone who gave no name"}`;
  const said = decision.has_expired ? `Nobody decided in time, so ${whatCounts(decision.question)}.` : who;
  return [badge(wordOf(decision)), make("span.text", {}, said), make("time.soft", {}, dated(decision.at))];
}

function detailsOf(decision) {
  if (decision.has_expired) return decision.by ? [make("p.text.detail", {}, `${decision.by} answered too late.`)] : [];
  const before = new Map((decision.question?.fields ?? []).map((field) => [field.name, field.value]));
  const changes = (decision.changes ?? []).filter((field) => before.get(field.name) !== field.value);
  const lines = changes.map((field) => `${field.name}: ${before.get(field.name) ?? "(none)"} → ${field.value}`);
  return [...lines, decision.text].filter(Boolean).map((line) => make("p.text.detail", {}, line));
}

function troubleWith(run) {
  if (run.needs === "outcome") return "An effect began, and may or may not have happened. Find out which.";
  if (run.status === "running") return "Its process died.";
  if (run.status === "done") return "It has ended, but a call could not be undone.";
  return run.status === "cancelled" ? "It was cancelled, and has effects that stand." : "It did not finish.";
}

// Beside open questions, it only offers to end the run.
class TroubleCard extends Card {
  constructor(run) {
    const isAsking = run.pending.length > 0;
    const advice = "Trying again keeps what is done, and does again what failed. It asks about an effect of unknown outcome.";
    const head = [
      make("h3", {}, troubleWith(run)),
      run.status !== "running" && run.error && make("pre.text", {}, run.error),
      run.can_retry && make("p.soft", {}, advice),
      run.other_runner && make("p.soft.text", {}, `This server cannot go on with it. Resume it with the Runner ${run.other_runner}.`),
    ];
    super(isAsking ? "aside" : run.needs === "outcome" ? "warn" : "bad", isAsking ? [] : head);
    const retry = () => ["answers", [["answers", "{}"], ["retry_failed", String(run.status !== "running")]]];
    const [label, look] = isAsking ? ["End this run without deciding", "quiet"] : ["Dismiss", ""];
    this.first = make("div.buttons", {},
      run.can_retry && this.decider("Try again", "primary", retry),
      run.needs && this.opener(label, look, () => this.dismissal(run)),
    );
    this.show(this.first);
  }

  dismissal(run) {
    const [label, box] = textBox(run.needs === "outcome" ? "Note what you found out" : "Note (optional)");
    const ending = " The run is cancelled for good. Its worker undoes its Sagas, and any other effect stands.";
    const text = make("p", {}, `This takes it off the list, as dealt with.${run.dismissal_cancels ? ending : ""}`);
    return this.step([text, label], "Dismiss it", "danger", () => ["dismiss", [["text", JSON.stringify(box.value)]]]);
  }
}
