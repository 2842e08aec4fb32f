import { z } from 'zod';
import { digestOf } from '../core/digest';
import { InputError } from '../core/errors';
import { inputsSchema, type Inputs, type InputsRef } from '../core/inputs';
import { FILE, readStored, type Store } from './store';

const storedSchema = inputsSchema.extend({ version: z.literal(1) });

/** Named by their digest, so that a conflicting submission replaces nothing. */
export async function writeInputs(store: Store, id: string, inputs: Inputs): Promise<InputsRef> {
  const sha256 = digestOf(inputs);
  await store.put(id, FILE.inputs(sha256), JSON.stringify({ version: 1, ...inputs }));
  return { id, sha256 };
}

/** The request as it was made. Throws an InputError if its inputs have gone. */
export async function withInputs<Spec extends Inputs>(
  store: Store,
  spec: Spec,
  ref: InputsRef | undefined,
): Promise<Spec> {
  if (!ref) return spec;
  const stored = await readStored(store, ref.id, FILE.inputs(ref.sha256), storedSchema);
  if (!stored)
    throw new InputError(
      `${store.location} lacks the inputs of "${ref.id}". Give clients, gateways and workers the same --trials-dir.`,
    );
  const { version, ...inputs } = stored;
  return { ...spec, metadata: undefined, ...inputs };
}
