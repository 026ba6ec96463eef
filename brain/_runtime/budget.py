"""A run's limits, their meter and accounts, and the exceptions that pause or stop a run.

The rule: a call is counted before it is made, and a stop is never taken back. `Pause` and `Stop`
are not `Exception`s, so a user's `except Exception` lets them by.
"""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import attrs

from brain._values import checks
from brain._values.usage import NOTHING, Usage
from brain.errors import ConfigError


@attrs.frozen(repr=False)
class Budget:
    """The most that a run may spend, over all its threads and resumes. None means no limit.

    Call counts are exact. Tokens and dollars overshoot by about one call: a call waits if those in
    flight are likely to use up the rest, and is refused only once that is really spent. `usd` with
    a model of unknown price is a `ConfigError`.

    A call's likely cost comes from its prompt and from the model's `max_tokens` and price, or else
    from the model's earlier calls. Until a model has answered, a reply is taken to be 2,000 tokens,
    and a call that cannot be priced $0.10. Others wait up to three seconds for a cancelled call
    that goes on. A streamed reply that is cut short is charged at four bytes a token, since
    providers count only at its end.

    `seconds` cuts HTTP waits and retry sleeps short, and the run ends as `"deadline"`. The clock
    stands still while the run is suspended, or waits for any `reviewer`.

    Once `tool_errors` tool calls have failed, no other starts. Wrong arguments and denials count as
    failures, and a person's rejection does not.

    With a `key`, all the runs in a store that have that key share the limits, for each `"hour"`,
    `"day"` or `"month"` (UTC) that `per` names, or else for ever. `seconds` and `tool_errors` stay
    each run's own. Nested Runners with one key count a call once. A call that is cut off because
    its process is killed is not counted.

    >>> Budget(model_calls=20, usd=0.10).usd
    0.1
    """

    model_calls: int | None = None
    tool_calls: int | None = None
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None
    tool_errors: int | None = attrs.field(default=None, kw_only=True)
    key: str | None = attrs.field(default=None, kw_only=True)
    per: Literal["hour", "day", "month"] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name in (*LIMITS, "tool_errors"):
            if (limit := getattr(self, name)) is not None and name in ("usd", "seconds"):
                checks.amount(f"Budget({name}=)", limit)
            elif limit is not None:
                checks.whole_number(f"Budget({name}=)", limit, least=0)
        if self.key is not None and not checks.text("Budget(key=)", self.key):
            raise ConfigError("Budget(key=) is empty. Name whose budget it is.")
        if self.per is not None and (self.per not in list(PERIODS) or self.key is None):
            raise ConfigError(
                f"Budget(per=) needs a key=, and is one of {list(PERIODS)}, got {self.per!r}."
            )

    def __repr__(self) -> str:
        added = (name for name in ("tool_errors", "key", "per") if getattr(self, name) is not None)
        shown = (*LIMITS, *added)
        return f"Budget({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


LIMITS = ("model_calls", "tool_calls", "tokens", "usd", "seconds")
PERIODS = {"hour": "%Y-%m-%d %H", "day": "%Y-%m-%d", "month": "%Y-%m"}
UNLIMITED = Budget()


def capped(budget: Budget) -> dict[str, float]:
    """Its limits on calls, tokens and dollars, by name."""
    return {name: most for name in Amount._fields if (most := getattr(budget, name)) is not None}


class Halt(BaseException):
    """Ends the work in progress without failing it, so that a resume can go on from there."""

    reason: str
    cause: Exception | None = None


class Pause(Halt):
    """One line of work waits for a person, an event or a time. Its sibling branches go on."""

    reason = "suspended"


class Stop(Halt):
    """No new work may start below the owner of `meter`."""

    def __init__(
        self, meter: object, reason: str, message: str, cause: Exception | None = None
    ) -> None:
        super().__init__(message)
        self.meter = meter
        self.reason = reason
        self.cause = cause

    def again(self) -> Stop:
        """A copy to raise, since threads must not share one traceback."""
        return Stop(self.meter, self.reason, str(self), self.cause)


class Meter:
    """What a subtree has spent, and whether it was stopped. A stop is never taken back.

    Its limits are checked against `account`, which is its own unless a shared one is given.

    Attributes:
        spent: What this subtree has spent. The run's lock guards it.
        lines: For each depth of model calls, the lock at which calls queue while they wait.
    """

    tool_errors = 0
    lets_effects_end = False  # if so, its stop does not cut off an effect that is under way
    is_total = False  # it is that of a whole batch
    is_inner = False  # if so, its stop is recorded as an ordinary failure
    # Outside spending sets these two. They leave work under way alone, and refuse the next step.
    used_up: str | None = None  # the name of a limit
    lacks_price = False

    def __init__(self, budget: Budget = UNLIMITED, account: Account | None = None) -> None:
        self.budget = budget
        self.is_timed = budget.seconds is not None  # or it gives up on work after a timeout
        self._has_own_account = account is None and budget is not UNLIMITED and bool(capped(budget))
        self.account = Account() if self._has_own_account else account
        self.lines: dict[int, threading.Lock] = {}
        self.spent = NOTHING
        self.stopped: Stop | None = None
        self.deadline: float | None = None
        self.wakers: set[Callable[[], object]] = set()
        self._waiting = 0
        self._left = 0.0

    def start(self, spent: Usage, seconds: float) -> None:
        """Start counting, from what earlier attempts at this run used."""
        self.spent = spent
        if self.account is not None and self._has_own_account:
            self.account.spent = Amount.of(spent)
        if self.budget.seconds is not None:
            self.deadline = time.monotonic() + self.budget.seconds - seconds

    def stop(self, reason: str, message: str, cause: Exception | None = None) -> Stop:
        """Stop the subtree, and give the exception that unwinds it."""
        if self.stopped is None or (self.stopped.reason == "budget" and reason != "budget"):
            self.stopped = Stop(self, reason, message, cause)
        if reason != "budget":
            for wake in list(self.wakers):
                wake()
        return self.stopped.again()

    def time_left(self) -> float | None:
        if self.budget.seconds is None:
            return None
        deadline = self.deadline
        return max(0.0, self._left if deadline is None else deadline - time.monotonic())

    def check_clock(self) -> None:
        if self.time_left() == 0:
            self.stop("deadline", self._used_up("seconds"))

    def reached(self, spent: Amount, names: tuple[str, ...]) -> str | None:
        """The first of these limits that `spent` reaches, if any."""
        for name in names:
            limit = getattr(self.budget, name)
            if limit is not None and round(getattr(spent, name), 12) >= limit:  # 10 * 0.1 is 1
                return name
        return None

    def reached_with(self, more: Amount) -> str | None:
        """The limit on tokens or dollars that its account would reach with this much more."""
        if self.account is None:
            return None
        return self.reached(self.account.current().total().plus(more), ("tokens", "usd"))

    def refuse(self, name: str) -> Stop:
        """Stop the subtree, since this limit is used up."""
        return self.stop("budget", self._used_up(name))

    def check_outside(self) -> None:
        """Refuse to go on if other libraries' calls have used up a limit, or have no price."""
        if self.lacks_price:
            raise ConfigError(
                f"Budget(usd={self.budget.usd}) cannot be kept: spend() was given a usage of "
                "unknown price. State it as Usage(usd=), with 0.0 for free, or cap tokens= or "
                "model_calls= instead."
            )
        if self.used_up is not None:
            raise self.refuse(self.used_up)

    def check_tool_errors(self) -> None:
        if (most := self.budget.tool_errors) is not None and self.tool_errors >= max(most, 1):
            raise self.refuse("tool_errors")

    def pause_clock(self, change: int) -> None:
        """Count waits, such as for a person. The clock stands still while there is one."""
        self._waiting += change
        if self.budget.seconds is not None:
            self._left = self.time_left() or 0.0
            self.deadline = None if self._waiting else time.monotonic() + self._left

    def _used_up(self, name: str) -> str:
        budget, limit = self.budget, f"{name}={getattr(self.budget, name)}"
        what, how = f"of {limit}", "under a larger Budget"
        if budget.key is not None and name in Amount._fields:
            what = f"{budget.key!r} of {limit}"
            if budget.per:
                what, how = f"{what} per {budget.per}", f"next {budget.per}, or {how}"
        elif self.is_inner:
            how += ", with retry_failed=True,"
        return f"The budget {what} is used up. Resume the run {how} to go on."


# What a budget is checked against: the sum that is spent, and the claims of the calls in flight.
#
# An `Account` only keeps these numbers. `spending.py` decides, in one way for every account,
# whether a call may start. This one is in memory, and `stores/_shared_budget.py` has one in a
# database.


T = TypeVar("T")

LEFT_BEHIND = 3.0  # seconds for which others wait for a call that is cancelled or held up
OF_MODEL_CALLS = ("model_calls", "tokens", "usd")  # the limits that a model call draws on


class Amount(NamedTuple):
    """The parts of a `Usage` that a budget can limit."""

    model_calls: float = 0
    tool_calls: float = 0
    tokens: float = 0
    usd: float = 0.0

    @classmethod
    def of(cls, usage: Usage) -> Amount:
        return cls(usage.model_calls, usage.tool_calls, usage.tokens, usage.usd or 0.0)

    def plus(self, other: Amount) -> Amount:
        return Amount(*map(operator.add, self, other))

    def minus(self, other: Amount) -> Amount:
        return Amount(*map(operator.sub, self, other))

    def names(self) -> tuple[str, ...]:
        """The names of the parts that are not 0."""
        return tuple(name for name, part in zip(self._fields, self, strict=True) if part)


class Estimate(NamedTuple):
    """What a call in flight is likely to cost. `depth` is the number of model calls around it."""

    tokens: int = 0
    usd: float = 0.0
    depth: int = 0


@attrs.define(eq=False)
class Claim:
    """One call's place in the accounts above it.

    Attributes:
        call: The model call or tool call itself, which is counted before it is made.
        record: That of its run.
        tickets: Its name in each account that needs one.
    """

    call: Amount
    record: object
    estimate: Estimate = Estimate()  # noqa: RUF009
    tickets: dict[Account, str] = attrs.Factory(dict)


class Account:
    """An account in memory. Each method that takes `opened` is called inside `open`.

    Attributes:
        database: Where it is kept, or "". All accounts of one database are opened together.
    """

    database = ""

    def __init__(self) -> None:
        self.spent = self._outside = Amount()
        self._claims: set[Claim] = set()
        self._lock = threading.Lock()

    def current(self) -> Account:
        """The account for a call that starts now. It is another one in each period."""
        return self

    def open(self, work: Callable[[Any], T]) -> T:
        """Call `work` while nobody else can change the account. It may be called again."""
        with self._lock:
            return work(None)

    def read(self, opened: Any, claim: Claim) -> tuple[Amount, Iterable[Estimate]]:
        """What is spent and what is in flight, without `claim`."""
        if claim in self._claims:  # a store's transaction is being repeated
            self.book(opened, claim, Amount().minus(claim.call))
        return self.spent, [other.estimate for other in self._claims]

    def hold(self, opened: Any, claim: Claim) -> None:
        """Count the call, and set its estimate aside."""
        self.spent = self.spent.plus(claim.call)
        self._claims.add(claim)

    def book(self, opened: Any, claim: Claim, cost: Amount) -> None:
        """Add what the call has cost, in place of its estimate."""
        self.spent = self.spent.plus(cost)
        self._claims.discard(claim)

    def settle(self, claim: Claim, cost: Amount) -> None:
        """As `book`, from outside `open`."""
        self.open(lambda opened: self.book(opened, claim, cost))

    def total(self) -> Amount:
        """All that is spent."""
        return self.open(lambda opened: self.read(opened, Claim(Amount(), None))[0])

    def add_outside(self, cost: Amount) -> None:
        """Add what another library's call has cost. It had no claim."""
        with self._lock:
            self.spent, self._outside = self.spent.plus(cost), self._outside.plus(cost)

    def outside(self) -> Amount:
        """The part of the total that came from `add_outside`."""
        return self._outside
