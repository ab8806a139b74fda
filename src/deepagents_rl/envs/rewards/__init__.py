"""What an episode in a repository earns."""
