"""Every setting, declared once. Its flag, variable, help text and docs row come from here."""
