"""A trip is booked step by step. A manager says no, and each booking is taken back."""

from brain.patterns import HITL, PatternChain, Saga, tool

booked: set[str] = set()


def cancel(booking: str, city: str) -> None:
    booked.remove(booking)
    print("Cancelled:", booking)


@tool(undo=cancel)
def flight(city: str) -> str:
    booked.add(booking := f"a flight to {city}")
    return booking


@tool(undo=cancel)
def hotel(city: str) -> str:
    booked.add(booking := f"a room in {city}")
    return booking


def book(city: str) -> str:
    return f"{flight(city)} and {hotel(city)}"


trip = Saga(PatternChain([book, HITL(question="Pay for this trip?")]))

waiting = trip.run("Lisbon")
print(waiting.pending[0]["question"], waiting.pending[0]["draft"])
result = trip.resume(waiting, "reject")
print(f"The run was {result.stop_reason}, and {len(booked)} bookings are left.")
