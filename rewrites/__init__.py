"""The passes that turn gradient nodes into something a runtime can run."""
