"""`accelerate launch`, its config files and `notebook_launcher`, on Paceline's launcher."""
