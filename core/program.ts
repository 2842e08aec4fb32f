/** An agent that is a program in the sandbox: how to fetch it and how to start it. */
import { z } from 'zod';
import { VARIABLE_NAME } from './inputs';

/** Nothing that a package manager could take for an option. */
const packageSpec = z.string().regex(/^[\w@][^\s\p{Cc}]*$/u, 'must be the name of a package');
/** YAML would read 1.10 as 1.1. */
const quoted = z.string('must be text, so put it in quotes');

export const releaseSchema = quoted.regex(/^\w[\w.+-]{0,63}$/, 'must be one version, such as "1.2.3"');

const launch = {
  command: z.string().regex(/\S/, 'must not be blank'),
  env: z.record(z.string().regex(VARIABLE_NAME, 'is no name for a variable'), quoted).default({}),
  files: z
    .record(
      z.string().regex(/^(?!\/)(?!(.*\/)?\.\.(\/|$))\P{Cc}+$/u, 'must be a path inside its home'),
      z.string(),
    )
    .default({}),
};

/** As a user writes it. */
export const programEntrySchema = z
  .strictObject({
    npm: packageSpec.optional(),
    pip: packageSpec.optional(),
    version: releaseSchema.optional(),
    folder: z.string().min(1).optional(),
    runtime: z.array(packageSpec).default([]),
    ...launch,
  })
  .refine(({ npm, pip }) => npm === undefined || pip === undefined, 'give npm or pip, not both')
  .refine(({ npm, pip, version }) => ((npm ?? pip) === undefined) === (version === undefined), {
    error: 'a package from npm or pip and its version go together',
    path: ['version'],
  })
  .refine(({ pip, runtime }) => pip === undefined || runtime.some((name) => /^python\b(?!-)/.test(name)), {
    error: 'a package from pip needs a Python here, such as [python=3.12]',
    path: ['runtime'],
  });

/** As a host holds it. `dir` is never written again, so a trial keeps what it began with. */
export const programSchema = z.object({
  ...launch,
  release: z.string().optional(),
  dir: z.string().optional(),
});

/** As a trial holds it, with the folder of the relay's Node. */
export const heldProgramSchema = programSchema.extend({ node: z.string() });

export type HeldProgram = z.output<typeof heldProgramSchema>;
export type ProgramEntry = z.output<typeof programEntrySchema>;
export type Program = z.output<typeof programSchema>;
