from coati.assembly import Assembly as Assembly
