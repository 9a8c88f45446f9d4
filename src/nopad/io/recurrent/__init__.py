"""Find a recurrent layer among saved arrays, and give its weights torch's names and layout."""
