import { z } from 'zod';
import { observation } from './bash';
import type { CommandEntry } from './entries';
import { parseArguments, type Arguments, type Tool } from './tool';

/** Bash source from the tools file. An argument reaches it only as the variable `arg_<name>`, so it is never code. */
export function commandTool({ description, parameters, command }: CommandEntry): Tool {
  const undeclared = parameters.required?.find((name) => !Object.hasOwn(parameters.properties, name));
  if (undeclared !== undefined)
    throw new Error(`parameters.required lists "${undeclared}", which is not among its properties`);
  const schema = z.fromJSONSchema({ ...parameters, additionalProperties: false });
  return {
    signature: { description, parameters },
    async call(args, call) {
      const variables = Object.entries(parseArguments(schema, args) as Arguments).map(
        ([name, value]) =>
          [`arg_${name}`, typeof value === 'string' ? value : JSON.stringify(value)] as const,
      );
      const run = await call.exec(command, Object.fromEntries(variables));
      return { text: run.returncode === 0 ? run.output || '(no output)' : observation(run) };
    },
  };
}
