"""Opens the folders and configs that `plan` and `merge` are given."""
