"""What helps a user on their way: doctor, explain and demo."""
