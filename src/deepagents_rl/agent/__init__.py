"""The one episode loop, and the policies that write its turns."""
