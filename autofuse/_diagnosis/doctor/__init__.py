"""Facts about the set-up are gathered first and judged apart, so that any can be judged here."""
