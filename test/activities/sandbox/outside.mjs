// The world outside a sandbox: a resolver, and sites that all share one address and say what they were asked for.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer as createHttp } from 'node:http';
import { createServer as createHttps } from 'node:https';
import { createServer } from 'node:net';

const pem = readFileSync(process.argv[2]);

/** Every name is at 192.0.2.10. */
function answer(query) {
  const end = query.indexOf(0, 12) + 5;
  const isA = query.readUInt16BE(end - 4) === 1;
  const record = isA ? [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 192, 0, 2, 10] : [];
  const header = [0x81, 0x80, 0, 1, 0, Number(isA), 0, 0, 0, 0];
  return Buffer.from([...query.subarray(0, 2), ...header, ...query.subarray(12, end), ...record]);
}

function site({ url, headers, socket }, response) {
  if (url === '/endless') response.write('begun\n');
  else if (url === '/large') response.end(Buffer.alloc(20_000_000));
  else response.end(`${headers.host.split(':')[0]} at ${socket.localAddress}`);
}

const quiet = (socket) => socket.on('error', () => undefined);
const udp = (port, address, reply) => {
  const socket = createSocket('udp4', (message, from) =>
    socket.send(reply(message), from.port, from.address),
  );
  return socket.bind(port, address);
};
const resolve = (socket) =>
  quiet(socket).on('data', (framed) => {
    const reply = answer(framed.subarray(2));
    socket.write(Buffer.from([0, reply.length, ...reply]));
  });

const servers = [
  udp(53, '192.0.2.53', answer),
  createServer(resolve).listen(53, '192.0.2.53'),
  // On the gateway of every network too.
  createServer((socket) => quiet(socket).pipe(socket)).listen(7, '0.0.0.0'),
  ...['192.0.2.10', '192.0.2.20'].flatMap((address) => [
    createHttp(site).listen(8080, address),
    createHttps({ key: pem, cert: pem }, site).listen(443, address),
    udp(7, address, (message) => message),
  ]),
];
await Promise.all(servers.map((server) => once(server, 'listening')));
console.log('listening');
