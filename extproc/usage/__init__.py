"""What is done with a settled request, and the limits that it counts against."""
