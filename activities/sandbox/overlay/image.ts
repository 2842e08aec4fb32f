import { z } from 'zod';
import { SYSTEM_PATH } from '../shell';

export const imageSchema = z.object({
  version: z.literal(1),
  /** The folder of its files. */
  root: z.string(),
  /** What a Dockerfile changed in them. */
  layer: z.string().optional(),
  env: z.record(z.string(), z.string()),
  workdir: z.string(),
  user: z.string(),
  entrypoint: z.array(z.string()),
});

/** An image as folders on this machine. */
export type Image = z.output<typeof imageSchema>;

const ociConfigSchema = z.object({
  Env: z.array(z.string()).nullish(),
  WorkingDir: z.string().nullish(),
  User: z.string().nullish(),
  Entrypoint: z.array(z.string()).nullish(),
});

export function parseVariables(entries: string[]): Record<string, string> {
  const pairs = entries.flatMap((entry) => {
    const at = entry.indexOf('=');
    return at > 0 ? [[entry.slice(0, at), entry.slice(at + 1)] as const] : [];
  });
  return Object.fromEntries(pairs);
}

/** `config` is the object of that name in an OCI image's configuration. */
export function imageAt(root: string, config: unknown = {}): Image {
  const { Env, WorkingDir, User, Entrypoint } = ociConfigSchema.parse(config ?? {});
  return {
    version: 1,
    root,
    env: { PATH: SYSTEM_PATH, ...parseVariables(Env ?? []) },
    workdir: WorkingDir?.length ? WorkingDir : '/',
    user: User ?? '',
    entrypoint: Entrypoint ?? [],
  };
}
