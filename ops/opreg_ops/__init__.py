"""opreg's built-in operators, a module per family. `plugin` publishes every op declared here."""
