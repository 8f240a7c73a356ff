"""Who is calling, and the rules that apply to them."""
