// A real MCP server: on standard input and output, or with the argument "http" on a loopback port that it prints.
const { McpServer } = require('@modelcontextprotocol/sdk/server/mcp.js');
const { StdioServerTransport } = require('@modelcontextprotocol/sdk/server/stdio.js');
const { StreamableHTTPServerTransport } = require('@modelcontextprotocol/sdk/server/streamableHttp.js');
const { appendFileSync } = require('node:fs');
const { createServer } = require('node:http');
const { z } = require('zod');

const say = (text) => ({ content: [{ type: 'text', text }] });

function build() {
  const server = new McpServer({ name: 'test', version: '1' });
  const tool = (name, inputSchema, run) => server.registerTool(name, { description: name, inputSchema }, run);
  tool('add', { a: z.number(), b: z.number() }, ({ a, b }) => say(String(a + b)));
  tool('shout', { text: z.string() }, ({ text }) => say(text.toUpperCase()));
  tool('whoami', {}, () =>
    say(JSON.stringify({ pid: process.pid, key: process.env.KEY, other: process.env.TEST_KEY })),
  );
  tool('refuse', {}, () => ({ ...say('no such record'), isError: true }));
  tool('stall', {}, () => new Promise(() => undefined));
  tool('crash', {}, () => process.exit(1));
  tool('charge', { log: z.string() }, ({ log }) => new Promise(() => appendFileSync(log, 'called\n')));
  tool('hang_up', {}, () => new Promise(() => setTimeout(() => process.exit(1), 50)));
  return server;
}

if (process.argv[2] === 'http') {
  const http = createServer(async (request, response) => {
    if (request.headers.authorization !== 'Bearer sesame') return void response.writeHead(401).end();
    if (request.method !== 'POST') return void response.writeHead(405).end();
    const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: undefined });
    await build().connect(transport);
    await transport.handleRequest(request, response);
  });
  http.listen(0, '127.0.0.1', () => console.log(String(http.address().port)));
  process.stdin.resume().on('end', () => process.exit());
} else void build().connect(new StdioServerTransport());
