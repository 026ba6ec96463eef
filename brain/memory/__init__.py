"""What agents keep from one run to the next."""

from brain.memory._conversation import Conversation
from brain.memory._semantic import SemanticMemory

__all__ = ["Conversation", "SemanticMemory"]
