"""The one door for user data: dtypes, shapes, names and checks."""
