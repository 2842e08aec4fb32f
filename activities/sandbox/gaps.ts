/** What a task asks for that a back end cannot give (`refused`) or does not enforce (`ignored`). */
export interface Gaps {
  refused: string[];
  ignored: string[];
}

/** The names whose values are truthy. */
export const named = (fields: Record<string, unknown>): string[] =>
  Object.keys(fields).filter((name) => fields[name]);
