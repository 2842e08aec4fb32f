/** The tools that need no set-up. They ask nothing of a sandbox but bash and coreutils. */
import { z } from 'zod';
import { withoutNul } from '../../core/inputs';
import type { CommandRun } from '../../core/trajectory';
import { sh } from '../sandbox/shell';
import { BASH_TOOL, observation } from './bash';
import type { BUILTIN_NAMES } from './entries';
import { BadArguments, jsonSchemaOf, parseArguments, type Call, type Tool } from './tool';

/** In base64, this fits in the output of one command. */
const CHUNK_BYTES = 384_000;
const MAX_EDIT_BYTES = 4_000_000;

const path = withoutNul
  .refine((value) => value !== '', 'must not be empty')
  .describe('Absolute, or relative to the working directory.');
const line = z
  .number()
  .min(1)
  .refine(Number.isSafeInteger, 'must be a whole number')
  .meta({ type: 'integer' });

const NEEDS_FILE = `
[[ -e $path ]] || { echo "$path does not exist."; exit 1; }
[[ -f $path ]] || { echo "$path is not a regular file."; exit 1; }
[[ -r $path ]] || { echo "$path cannot be read: permission denied."; exit 1; }
`;

const failure = (run: CommandRun): string =>
  run.timed_out ? observation(run) : `Error: ${run.output.trim()}`;

function define<S extends z.ZodType>(
  description: string,
  schema: S,
  run: (args: z.output<S>, call: Call) => Promise<string>,
): Tool {
  return {
    signature: { description, parameters: jsonSchemaOf(schema) },
    call: async (args, call) => ({ text: await run(parseArguments(schema, args), call) }),
  };
}

const bash = (): Tool =>
  define(
    BASH_TOOL.function.description,
    z.object({ command: z.string().describe(BASH_TOOL.function.parameters.properties.command.description) }),
    async ({ command }, call) => observation(await call.exec(command)),
  );

const viewFile = (): Tool =>
  define(
    'Shows a file with line numbers, or lists a directory.',
    z.strictObject({
      path,
      start_line: line.optional().describe('The first line to show, counted from 1.'),
      end_line: line.optional().describe('The last line to show.'),
    }),
    async ({ path, start_line = 1, end_line }, call) => {
      if (end_line !== undefined && end_line < start_line)
        throw new BadArguments('end_line is before start_line, so nothing ran');
      const head = end_line === undefined ? '' : sh` | head -n ${end_line}`;
      const script = `[[ -d $path ]] && exec ls -Ap -- "$path"${NEEDS_FILE}cat -n <"$path"${head}`;
      const run = await call.exec(script + sh` | tail -n +${start_line}`, { path });
      if (run.returncode !== 0) return failure(run);
      return run.output || (start_line > 1 ? `The file has fewer than ${start_line} lines.` : '(empty)');
    },
  );

/** The file's bytes, or why they cannot be had. `Sandbox.readFile` would read with more rights than the agent has. */
async function readAsAgent(path: string, call: Call): Promise<Buffer | string> {
  const chunks: Buffer[] = [];
  for (let offset = 0; ; offset += CHUNK_BYTES) {
    const read = sh`echo; tail -c +${offset + 1} <"$path" 2>/dev/null | head -c ${CHUNK_BYTES} | base64 | tr -d '\n'`;
    const run = await call.exec(NEEDS_FILE + read, { path });
    if (run.returncode !== 0) return failure(run);
    // Only the last line is ours: a shell may greet with a warning.
    const chunk = Buffer.from(run.output.slice(run.output.lastIndexOf('\n')), 'base64');
    if (offset + chunk.length > MAX_EDIT_BYTES)
      return `Error: ${path} is larger than ${MAX_EDIT_BYTES} bytes, which is too large to edit.`;
    chunks.push(chunk);
    if (chunk.length < CHUNK_BYTES) return Buffer.concat(chunks);
  }
}

async function replaceOnce(path: string, oldText: string, newText: string, call: Call): Promise<string> {
  const bytes = await readAsAgent(path, call);
  if (typeof bytes === 'string') return bytes;
  const old = Buffer.from(oldText);
  const at = bytes.indexOf(old);
  if (at < 0) {
    const hint = bytes.includes('\r\n') ? ' Its lines end in \\r\\n.' : '';
    return `Error: old_text does not occur in ${path}. It must match exactly, whitespace included.${hint}`;
  }
  if (bytes.includes(old, at + 1))
    return `Error: old_text occurs more than once in ${path}. Include more of the text around it.`;
  // Copying back keeps the file's mode, owner and links.
  const script = sh`set -e; copy=$(mktemp); trap 'rm -f "$copy"' EXIT
{ head -c ${at} <"$path"; printf %s ${newText}; tail -c +${at + old.length + 1} <"$path"; } >"$copy"
cat "$copy" >"$path"`;
  const run = await call.exec(script, { path });
  return run.returncode === 0 ? `Edited ${path}.` : failure(run);
}

const editFile = (): Tool =>
  define(
    'Creates or overwrites a file, or replaces one exact occurrence of some text in it.',
    z.strictObject({
      action: z.enum(['create', 'replace']),
      path,
      old_text: withoutNul.optional().describe('For replace: text that occurs exactly once in the file.'),
      new_text: withoutNul.describe(
        'For create, the whole file. For replace, what takes the place of old_text.',
      ),
    }),
    async ({ action, path, old_text, new_text }, call) => {
      if (action === 'replace') {
        if (!old_text) throw new BadArguments('replace needs an old_text that is not empty, so nothing ran');
        return replaceOnce(path, old_text, new_text, call);
      }
      if (old_text) throw new BadArguments('create takes no old_text, so nothing ran');
      const script = sh`[[ ! -e $path || -f $path ]] || { echo "$path is not a regular file."; exit 1; }
mkdir -p -- "$(dirname -- "$path")" && printf %s ${new_text} >"$path"`;
      const run = await call.exec(script, { path });
      return run.returncode === 0 ? `Wrote ${path}.` : failure(run);
    },
  );

export const BUILTINS: Record<(typeof BUILTIN_NAMES)[number], () => Tool> = {
  bash,
  view_file: viewFile,
  edit_file: editFile,
};
