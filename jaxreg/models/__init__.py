"""What is fitted: families, links, penalties, features and solver options."""
