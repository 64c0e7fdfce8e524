"""Model families. A family is one file that declares its cache groups and builds its layers."""
