"""Making objects unreadable for good, at an operator's word or at their greatest age."""
