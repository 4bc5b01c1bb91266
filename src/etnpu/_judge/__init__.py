"""How far outputs are from the float model's. The check, the search for a mix and the fp16 probe all ask here."""
