"""Models, fixtures and checks that several test modules share."""
