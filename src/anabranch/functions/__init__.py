"""Users' functions, such as rewards, graders, losses and callbacks: loading, calling and recognising them."""
