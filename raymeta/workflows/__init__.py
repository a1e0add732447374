"""What a user asks for, from start to end. The command line and the Python names call these."""
