"""One-off jobs on a mixture, each a public function and a command."""
