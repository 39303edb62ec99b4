"""Classical inference about one fit, and checks of its assumptions."""
