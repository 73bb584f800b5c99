"""GrammarCompiler, through llguidance."""
