"""What the commands do once their flags are parsed. The modules that users run import these only then."""
