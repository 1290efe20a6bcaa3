"""Recording what each step does to a Computer's files, showing it, and taking it back."""
