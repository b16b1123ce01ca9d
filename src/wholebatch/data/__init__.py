"""Reading the user's data: files, columns, chat templates and images."""
