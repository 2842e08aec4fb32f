/** A registry with every kind of tool, and the HTTP servers that it needs. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { MCP_SERVER, toolModule, toolsFile } from './support';

export const STDIO = { mcp_command: [process.execPath, MCP_SERVER] };

const HANGS_THE_FIRST_TIME = toolModule(
  `const { output } = await exec('echo x >>ran; wc -l <ran');
   appendFileSync(args.log, 'called\\n');
   if (readFileSync(args.log, 'utf8') === 'called\\n') await new Promise(() => {});
   return 'commands run: ' + output.trim();`,
  '{ log: z.string() }',
);
const MODULES = {
  grade: toolModule(
    `const { output } = await exec('printf %s "$word"', { word: args.word });
     return { text: output + ' in ' + trialId, reward: args.word.length };`,
    '{ word: z.string().min(2) }',
  ),
  say: toolModule('return args.text;', '{ text: z.string() }'),
  throws: toolModule('throw new Error("no such city");'),
  fatal: toolModule('throw Object.assign(new Error("the database is down"), { fatal: true });'),
  garbled: toolModule('return { text: "x", reward: NaN };'),
  slow: toolModule('await new Promise(() => {});'),
  unsafe: HANGS_THE_FIRST_TIME,
  safe: HANGS_THE_FIRST_TIME,
};

async function httpEntry(server) {
  const port = parseInt(String((await once(server.stdout, 'data'))[0]));
  return { mcp_url: `http://127.0.0.1:${port}/mcp`, headers: { Authorization: 'Bearer ${TEST_KEY}' } };
}

export async function startRegistry() {
  const servers = [0, 1].map(() => spawn(process.execPath, [MCP_SERVER, 'http']));
  const [steady, doomed] = await Promise.all(servers.map(httpEntry));
  const entries = [
    ...['bash', 'view_file', 'edit_file'].map((builtin) => ({ builtin })),
    {
      name: 'greet',
      description: 'Greets.',
      parameters: {
        type: 'object',
        properties: { who: { type: 'string' }, times: { type: 'integer', default: 1 } },
        required: ['who'],
      },
      command: 'printf "%s x%s" "$arg_who" "$arg_times"',
    },
    { name: 'nap', description: 'Naps.', command: 'sleep 60', timeout_sec: 0.2 },
    ...Object.keys(MODULES).map((name) => ({
      name,
      module: `${name}.ts`,
      repeatable: name === 'safe',
      timeout_sec: name === 'slow' ? 0.2 : 100,
    })),
    { ...STDIO, env: { KEY: '${TEST_KEY}' }, tools: ['add', 'whoami', 'refuse', 'charge'], timeout_sec: 100 },
    { ...STDIO, tools: ['crash'] },
    { ...steady, tools: ['shout'] },
    { ...steady, tools: ['stall'], timeout_sec: 0.2 },
    { ...doomed, tools: ['hang_up'] },
  ];
  const sources = Object.entries(MODULES).map(([name, text]) => [`${name}.ts`, text]);
  return {
    file: toolsFile(entries, Object.fromEntries(sources)),
    names: entries.flatMap((entry) => entry.tools ?? entry.name ?? entry.builtin),
    close: () => servers.forEach((server) => server.kill()),
  };
}
