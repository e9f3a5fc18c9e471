"""Runs models on made-up inputs."""
