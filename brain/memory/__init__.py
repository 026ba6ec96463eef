"""What agents keep from one run to the next: conversations, and facts that are found by meaning.

A turn is one message of a user with all that answered it. `_turn.py` records one, `_timeline.py`
finds those before it, and `_visibility.py` decides how much of them each agent is shown.
"""

from typing import TYPE_CHECKING

from brain import _lazy
from brain.memory._conversation import Conversation, EarlierTurns
from brain.memory._turn import Turn

if TYPE_CHECKING:
    from brain.memory._semantic import SemanticMemory
else:  # a program pays only for what it uses
    __getattr__, __dir__ = _lazy(__name__, {"._semantic": "SemanticMemory"})

__all__ = ["Conversation", "EarlierTurns", "SemanticMemory", "Turn"]
