"""Times the JavaScript package under Node."""
