import { afterAll } from '@jest/globals';
import { Stage } from './stage';

/** Gives a function that starts a stage with these flags. All of them close with the suite. */
export function useStages() {
  const stages: Stage[] = [];
  afterAll(() => Promise.all(stages.map((stage) => stage.close())));
  return (...flags: string[]) => stages[stages.push(new Stage({ flags })) - 1].start();
}
