/** The entries of a tools file. Each names its tools, so that a selection is checked without loading or asking anything. */
import { z } from 'zod';
import { MAX_SECONDS } from '../../core/deadlines';

export const BUILTIN_NAMES = ['bash', 'view_file', 'edit_file'] as const;

const name = z.string().regex(/^[\w.-]{1,64}$/, 'use up to 64 letters, digits, ".", "_" or "-"');
const timeout_sec = z.number().positive().max(MAX_SECONDS).optional();
const repeatable = z.boolean().default(false);
/** YAML reads `8080` and `true` as other than text. */
const word = z.union([z.string(), z.number(), z.boolean()], 'must be text').transform(String);
const words = z.record(z.string(), word).default({});

const parameters = z.looseObject({
  type: z.literal('object', 'must be "object": parameters is a JSON Schema, with type and properties'),
  properties: z
    .record(
      z.string().regex(/^\w+$/, 'becomes a variable, so use letters, digits or "_"'),
      z.record(z.string(), z.unknown()),
    )
    .default({}),
  required: z.array(z.string()).optional(),
});

const mcp = { tools: z.array(name).min(1), repeatable, timeout_sec };

/** By the key that tells the kind. */
export const ENTRY_SCHEMAS = {
  builtin: z.strictObject({ builtin: z.enum(BUILTIN_NAMES), timeout_sec }),
  command: z.strictObject({
    name,
    description: z.string().min(1),
    command: z.string().min(1),
    parameters: parameters.prefault({ type: 'object' }),
    timeout_sec,
  }),
  module: z.strictObject({
    name,
    module: z.string().min(1),
    repeatable,
    service: z.boolean().optional(),
    timeout_sec,
  }),
  mcp_command: z.strictObject({
    mcp_command: z.tuple([word], word, 'must be a list: the program, then its arguments'),
    cwd: z.string().default('.'),
    env: words,
    ...mcp,
  }),
  mcp_url: z.strictObject({
    mcp_url: z
      .url({ protocol: /^https?$/, error: 'must be an http:// or https:// URL' })
      .refine((url) => !/^[^/]*\/\/[^/]*@/.test(url), 'must hold no credentials: put them in headers'),
    headers: words,
    ...mcp,
  }),
};

export const toolEntrySchema = z.union(Object.values(ENTRY_SCHEMAS));
export type ToolEntry = z.output<typeof toolEntrySchema>;
export type CommandEntry = z.output<typeof ENTRY_SCHEMAS.command>;
export type ModuleEntry = z.output<typeof ENTRY_SCHEMAS.module>;
export type McpEntry = z.output<typeof ENTRY_SCHEMAS.mcp_command | typeof ENTRY_SCHEMAS.mcp_url>;

export function namesIn(entry: ToolEntry): string[] {
  if ('builtin' in entry) return [entry.builtin];
  return 'tools' in entry ? entry.tools : [entry.name];
}
