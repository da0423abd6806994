"""The built-in recipes, as YAML files named METHOD-SCALE. `parts/` holds what they share."""
