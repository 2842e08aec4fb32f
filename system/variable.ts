/** An environment variable, unless it is empty. */
export const variable = (name: string): string | undefined =>
  process.env[name] === '' ? undefined : process.env[name];
