"""One module a check, each with a measure half (`plan`) and a judge half (`judge`)."""
