import { TrialError } from '../../core/errors';
import type { Pool } from '../../core/pool';

const TEMPLATE = /^\$\{([^}:]+)(?::-(.*))?\}$/s;
const EMBEDDED = /\$\{[^}:]+(?::-[^}]*)?\}/g;

/**
 * Expands the values that are wholly `${VAR}` or `${VAR:-default}`.
 * A variable that the operator has not allowed counts as unset, or any task could read the host's secrets.
 */
export function resolveEnv(
  env: Record<string, string>,
  allowed: string[],
  host: NodeJS.ProcessEnv = process.env,
  asker = 'task',
): Record<string, string> {
  const resolve = (value: string): string => {
    const [, name, fallback] = TEMPLATE.exec(value) ?? [];
    if (name === undefined) return value;
    const found = (allowed.includes(name) ? host[name] : undefined) ?? fallback;
    if (found !== undefined) return found;
    const remedy = allowed.includes(name)
      ? 'is not set. Set it for the worker'
      : `it may not read. Allow it with --allow-env ${name}`;
    throw new TrialError('task', `The ${asker} wants the host's variable ${name}, which ${remedy}.`);
  };
  return Object.fromEntries(Object.entries(env).map(([name, value]) => [name, resolve(value)]));
}

/** A shorter value is no secret, and hiding it would garble what the policy reads. */
const SECRET_LENGTH = 8;

/** A request's variables. `hide` puts its name in place of each value that came from the host. */
export function requestEnv(
  given: Record<string, string> = {},
  allowed: string[],
): { env: Record<string, string>; hide: (text: string) => string } {
  const env = resolveEnv(given, allowed, process.env, 'request');
  const secrets = Object.values(given)
    .flatMap((value) => TEMPLATE.exec(value)?.[1] ?? [])
    .map((name) => ({ name, value: (allowed.includes(name) && process.env[name]) || '' }))
    .filter(({ value }) => value.length >= SECRET_LENGTH)
    // A program's requests are JSON.
    .flatMap(({ name, value }) =>
      [value, JSON.stringify(value).slice(1, -1)].map((form) => ({ name, form })),
    );
  const hide = (text: string): string =>
    secrets.reduce((hidden, { name, form }) => hidden.replaceAll(form, () => `\${${name}}`), text);
  return { env, hide };
}

/** The same for templates inside a value, as in a header's `Bearer ${TOKEN}`. */
export function resolveWithin(values: Record<string, string>, allowed: string[]): Record<string, string> {
  const resolve = (template: string): string => resolveEnv({ template }, allowed).template ?? '';
  return Object.fromEntries(
    Object.entries(values).map(([name, value]) => [name, value.replace(EMBEDDED, resolve)]),
  );
}

/** What the operator has agreed to give a task's Compose file: its keys that reach the host, and the host's variables. */
export interface Consent {
  compose: string[];
  variables: Record<string, string>;
}

export function consentOf({
  allow_env,
  allow_compose = [],
}: Pick<Pool, 'allow_env' | 'allow_compose'>): Consent {
  const set = allow_env.flatMap((name) =>
    process.env[name] === undefined ? [] : [[name, process.env[name]] as const],
  );
  return { compose: allow_compose, variables: Object.fromEntries(set) };
}
