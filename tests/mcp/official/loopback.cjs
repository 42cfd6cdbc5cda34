// The official servers name no host, and so would listen on every interface.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  const bound = typeof rest[0] === "string" ? rest : ["127.0.0.1", ...rest];
  // With a host, Node binds only after a look-up, and these servers read their port at once.
  const dns = require("node:dns");
  const lookup = dns.lookup;
  dns.lookup = (host, options, done) => (done ? done(null, [{ address: host, family: 4 }]) : options(null, host, 4));
  try {
    return listen.call(this, port, ...bound);
  } finally {
    dns.lookup = lookup;
  }
};
