"""Measures how many images the suites break, against AutoAttack and hand-written attacks."""
