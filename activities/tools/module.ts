/** A tool in the user's own TypeScript or JavaScript. It runs in the worker's process, with the worker's rights. */
import { existsSync } from 'node:fs';
import * as zod from 'zod';
import { clip, messageOf, TrialError } from '../../core/errors';
import { parseInput } from '../../core/parse';
import { untilAborted } from '../../system/shared-work';
import type { ModuleEntry } from './entries';
import {
  BadArguments,
  jsonSchemaOf,
  parseArguments,
  TIMED_OUT,
  type Call,
  type Situation,
  type Tool,
} from './tool';

const { z } = zod;

/** The second argument of a module's `run`. */
export type ModuleContext = Pick<Call, 'trialId' | 'signal' | 'exec'> & Situation;

const exportSchema = z.object({
  description: z.string().min(1),
  parameters: z.custom<zod.ZodType>((value) => value instanceof z.ZodObject, 'must be a z.object() of zod 4'),
  run: z.custom<(args: unknown, context: ModuleContext) => unknown>(
    (value) => typeof value === 'function',
    'must be a function',
  ),
});

const replySchema = z.union([
  z.string().transform((text) => ({ text })),
  z.object({ text: z.string(), reward: z.number().nullish() }),
]);
const fatalSchema = z.object({ fatal: z.literal(true) });

export async function moduleTool({ name, module: path, repeatable, service }: ModuleEntry): Promise<Tool> {
  if (!existsSync(path)) throw new Error(`${path} does not exist`);
  const { createJiti } = await import('jiti');
  // With our zod, a module needs no node_modules beside it.
  const jiti = createJiti(path, { fsCache: false, virtualModules: { zod } });
  const exported = await jiti.import(path, { default: true });
  const { description, parameters, run } = parseInput(
    exportSchema,
    exported,
    `the default export of ${path}`,
  );

  return {
    signature: { description, parameters: jsonSchemaOf(parameters) },
    async call(given, call) {
      const args = parseArguments(parameters, given);
      if (!repeatable) call.commit();
      const { trialId, signal, exec } = call;
      let returned: unknown;
      try {
        returned = await untilAborted(
          Promise.resolve(run.call(exported, args, { trialId, signal, exec, ...call.situation() })),
          signal,
        );
      } catch (error) {
        if (call.isOverdue() && service)
          throw new TrialError('sandbox', `The tool ${name} gave no answer in time.`);
        if (call.isOverdue()) return TIMED_OUT;
        signal.throwIfAborted();
        if (error instanceof BadArguments) throw error;
        if (service || fatalSchema.safeParse(error).success)
          throw new TrialError('sandbox', `The tool ${name} failed: ${clip(messageOf(error), 500)}`);
        return { text: `Error: ${messageOf(error)}` };
      }
      const reply = replySchema.safeParse(returned);
      if (reply.success) return reply.data;
      throw new TrialError(
        'sandbox',
        `The tool ${name} returned neither text nor { text, reward } with a finite reward. Correct ${path}.`,
      );
    },
  };
}
