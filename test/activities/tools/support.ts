import { join } from 'node:path';
import { tempDir, writeFiles, type Files } from '../../support/tasks';

export const MCP_SERVER = join(__dirname, 'mcp-server.cjs');
export const DONE = { message: { role: 'assistant', content: 'Done.' } };

/** A reply with these calls, each a name and arguments. Arguments that are a string are sent as they are. */
export const calls = (...made) => ({
  message: {
    role: 'assistant',
    content: '',
    tool_calls: made.map(([name, args = {}], index) => ({
      id: `c${index}`,
      type: 'function',
      function: { name, arguments: typeof args === 'string' ? args : JSON.stringify(args) },
    })),
  },
});

export const answersIn = (messages) =>
  messages.filter(({ role }) => role === 'tool').map(({ content }) => content);

export const namesOffered = (call) => call.body.tools.map((tool) => tool.function.name);

/** The source of a module whose `run` has this body. */
export const toolModule = (body: string, parameters = '{}') => `
import { appendFileSync, readFileSync } from 'node:fs';
import { z } from 'zod';
export default {
  description: 'A test tool.',
  parameters: z.object(${parameters}),
  async run(args: any, { exec, signal, trialId }: any) { ${body} },
};`;

/** Writes a tools file with `files` beside it. JSON is YAML too. */
export const toolsFile = (content: unknown[] | string | Buffer, files: Files = {}) =>
  join(
    writeFiles(tempDir(), {
      'tools.yaml': Array.isArray(content) ? JSON.stringify({ tools: content }) : content,
      ...files,
    }),
    'tools.yaml',
  );
