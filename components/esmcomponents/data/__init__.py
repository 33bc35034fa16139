"""The files behind `builtin:NAME`. NOTICE says where they come from."""
