// One run: what it asks, what has been done, and the conversation.

const OUTCOMES = {
  done: ["Done", "good"],
  failed: ["Failed", "bad"],
  unknown: ["Unknown outcome", "warn"],
  "not undone": ["Could not be undone", "bad"],
};
const SHOWN_MESSAGES = 12;

// Every card that was made, so that what was typed in it outlasts a look at another run.
const madeCards = new Map();

class RunPane {
  constructor(id, actions) {
    const asked = [...madeCards.values()].filter((card) => card.runId === id && card.unsent?.length);
    Object.assign(this, { id, actions, asked, updates: 0 });
    this.path = `runs/${encodeURIComponent(id)}`;
    this.head = make("div", {});
    this.cards = make("div", {});
    this.ending = make("div", {});
    this.happened = make("div", {});
    this.conversation = make("div", {});
    this.traceBody = make("div", {});
    this.trace = make("details", { ontoggle: () => this.drawTrace() }, make("summary.folded", {}, "Trace"), this.traceBody);
    const back = make("button.back.quiet", { onclick: actions.back }, "‹ All");
    const columns = make("div.columns", {}, this.conversation, this.happened);
    this.parts = [back, this.head, this.cards, this.ending, columns, this.trace, make("p.soft.text", {}, `Run ${id}`)];
    this.trace.hidden = true;
  }

  // Of two replies, only that of the later request counts.
  async update(path = `${this.path}?view=${this.run?.version ?? ""}`, body = undefined) {
    const number = ++this.updates;
    const response = await request(path, body).catch((error) => {
      if (error.status !== 404) throw error;
      for (const [key, card] of madeCards) if (card.runId === this.id) madeCards.delete(key);
      if (this.head.isConnected) $("#run").replaceChildren(this.parts[0], make("p.soft", {}, "There is no such run. It may have been deleted."));
      this.isGone = true;
    });
    const run = response?.status === 200 && (await response.json());
    if (run && number === this.updates) {
      this.run = run;
      this.clockAhead = run.now - Date.now() / 1000;
      if (this.head.isConnected) this.draw(run);
    }
    for (const card of this.asked) card.tick(Date.now() / 1000 + this.clockAhead);
  }

  async send(path, pairs, version = "") {
    const by = $("#by").value.trim();
    if (!by) {
      $("#by").focus();
      throw new Error("Fill in your name first, at the top. It is kept with the decision.");
    }
    const body = objectText([...pairs, ["by", JSON.stringify(by)]]);
    try {
      await this.update(`${this.path}/${path}?view=${version}`, body);
    } finally {
      await this.actions.refresh(); // after a refusal, this shows who was first
    }
  }

  draw(run) {
    redraw(this.head, [run.status, run.needs, run.tags, run.stop_reason], () => this.heading(run));
    this.drawCards(run);
    redraw(this.ending, [run.answer, run.error, run.pending.length, !this.trouble], () => this.outcome(run));
    redraw(this.happened, run.happened, () => happenedIn(run));
    redraw(this.conversation, run.conversation, () => conversationIn(run));
    this.trace.hidden = false;
    this.drawTrace();
  }

  heading(run) {
    const tags = Object.entries(run.tags).map(([name, value]) =>
      make("button.tag", { title: "Show only this tag", onclick: () => this.actions.filter(name, value) }, `${name}=${value}`),
    );
    const about = make("span.soft.text", {}, dated(run.created));
    // A message such as "yes please" says little without the one before it.
    const before = run.conversation.at(-2);
    const reply = before?.role === "assistant" && make("p.soft.before", {}, `In reply to: ${before.text.slice(0, 300)}`);
    return [make("div.line", {}, badge(stateOf(run)), tags, about), reply, make("h2.text", {}, run.task.slice(0, 500))];
  }

  // The card that has this key, which is made only if there is none yet, or it was closed unseen.
  card(key, makeCard, send) {
    const known = madeCards.get((key = `${this.id} ${key}`));
    if (!known || (known.isClosed && !this.asked.includes(known))) madeCards.set(key, makeCard());
    return Object.assign(madeCards.get(key), { runId: this.id, send });
  }

  drawCards(run) {
    for (const question of run.pending) {
      const card = this.card(question.id, () => new QuestionCard(question), (path, pairs) => this.send(path, pairs));
      if (!this.asked.includes(card)) this.asked.push(card);
    }
    this.cards.classList.toggle("many", this.asked.length > 3);
    const decisions = new Map(run.happened.filter((each) => each.question).map((each) => [each.question.id, each]));
    const open = new Set(run.pending.map((question) => question.id));
    for (const card of this.asked) if (!open.has(card.question.id)) card.closeAs(decisions.get(card.question.id));
    const hadFocus = this.trouble?.element.contains(document.activeElement);
    const state = JSON.stringify([run.status, run.needs, run.error, run.can_retry, run.happened.length, open.size]);
    const send = (path, pairs) => this.send(path, pairs, run.version);
    this.trouble = run.can_retry || run.needs ? this.card(state, () => new TroubleCard(run), send) : null;
    const elements = [...this.asked, this.trouble].filter(Boolean).map((card) => card.element);
    const hasNew = elements.some((each) => each.parentNode !== this.cards);
    arrange(this.cards, elements);
    if (hasNew) {
      elements.forEach((each) => cardSizes.observe(each));
      unsettle();
    }
    if (hadFocus && document.activeElement === document.body) $("#run").focus({ preventScroll: true });
  }

  outcome(run) {
    if (run.answer) return [make("h4", {}, "Answer"), make("pre.text.answer", {}, run.answer)];
    const isTold = run.pending.length || this.trouble || run.status === "running";
    return [!isTold && run.error && make("pre.text.soft", {}, run.error)];
  }

  drawTrace() {
    if (!this.trace.open || this.traceBody.drawnFrom === this.run.trace) return;
    this.traceBody.innerHTML = this.traceBody.drawnFrom = this.run.trace; // the server has escaped every text in it
  }

  focus() {
    (this.asked.find((card) => !card.isClosed) ?? this.trouble ?? { element: $("#run") }).element.focus();
  }
}

function happenedIn(run) {
  const items = run.happened.map((each) => {
    const earlier = each.earlier_run && make("a.soft", { href: `#${encodeURIComponent(each.earlier_run)}` }, "In an earlier turn");
    return make("li", {}, each.kind === "effect" ? effectLines(each) : decisionLines(each), earlier);
  });
  const leftOut = run.left_out && make("p.soft", {}, `${run.left_out.toLocaleString()} earlier ones are left out.`);
  const list = items.length ? make("ol.happened", {}, items) : make("p.soft", {}, "Nothing yet.");
  return [make("h4", {}, "Already done"), leftOut, list];
}

function effectLines(effect) {
  const name = make("b.text", {}, effect.name);
  const notes = [
    effect.starts > 1 && `It was started ${effect.starts} times.`,
    "allowed_by" in effect && `Nobody was asked, since ${effect.allowed_by ?? "someone"} chose Always allow.`,
  ];
  return [
    make("div.line", {}, badge(wordFor(OUTCOMES, effect.outcome)), name, make("time.soft", {}, dated(effect.at))),
    effect.fields.length && fieldList(effect.fields),
    effect.result && make("p.text.soft.result", {}, effect.result),
    ...notes.filter(Boolean).map((note) => make("p.soft", {}, note)),
  ];
}

function decisionLines(each) {
  const decision = each.kind === "action" ? { ...each, choice: each.action } : each;
  const asked = decision.question && make("p.text.soft.result", {}, decision.question.question);
  const draft = decision.question && !decision.question.tool && draftOf(decision.question); // a tool's is in its question
  return [make("div.line", {}, verdictOf(decision)), asked, draft, ...detailsOf(decision)];
}

function conversationIn(run) {
  const list = (messages) => make("ol.conversation", {}, messages.map(messageItem));
  const [earlier, latest] = [run.conversation.slice(0, -SHOWN_MESSAGES), run.conversation.slice(-SHOWN_MESSAGES)];
  const folded = make("details", {}, make("summary.folded", {}, `${earlier.length} earlier messages`));
  folded.addEventListener("toggle", () => folded.append(list(earlier)), { once: true });
  return [make("h4", {}, "Conversation"), earlier.length && folded, list(latest)];
}

function messageItem(message) {
  if (message.role === "left_out") return make("li.soft", {}, "Still earlier messages are left out.");
  const isUsers = message.role === "user";
  const from = (isUsers ? "User" : "Assistant") + (message.is_foreign ? " · not said here, but sent by the client" : "");
  const parts = [make("p.soft", {}, from), make("p.text", {}, message.text), fileButtons(message.files)];
  return make(`li.message.${isUsers ? "user" : ""}`, {}, parts);
}
