import type { Unready } from '../activities/phases/begin-step';
import { TrialError } from '../core/errors';
import { zeroVerdict, type StepFindings } from '../core/outcome';
import { combined, meets, type StepPlan } from '../core/task-steps';
import type { TrialRun } from './trial-run';

function note({ findings }: TrialRun, plan: StepPlan, step: StepFindings): void {
  const steps = (findings.steps ??= []);
  if (step.verdict)
    findings.verdict = combined(
      plan.strategy,
      steps.flatMap(({ verdict }) => verdict ?? []),
      step.verdict,
    );
  steps.push(step);
}

/** The steps that a broken sandbox cannot run score 0. Left out, they would make breaking it better than failing them. */
function forfeitRest(run: TrialRun, plan: StepPlan, { why: detail, evidence }: Unready): void {
  const why = `the sandbox broke: ${detail}`;
  for (const { name, min_reward } of plan.steps.slice(run.findings.steps?.length)) {
    const verdict = zeroVerdict(why, { broken: detail, evidence });
    note(run, plan, { name, verdict, not_run: why });
    if (!meets(verdict, min_reward)) return;
  }
}

/** Notes the task step that has just been verified, and sets up the next. False if there is none, or the trial ends here. */
export async function beginNextStep(run: TrialRun): Promise<boolean> {
  const { plan, findings } = run;
  const { end, verdict } = findings;
  const [current, next] = plan?.steps.slice(run.taskStep) ?? [];
  if (!plan || !current || !verdict) return false;
  note(run, plan, { name: current.name, stop_reason: end?.stop_reason, verdict });
  if (!next || findings.error || !meets(verdict, current.min_reward)) return false;

  const broken = verdict.broken ?? (end?.broken?.usable === false ? end.broken.detail : undefined);
  const unready =
    broken === undefined
      ? await run.beginStep(run.taskStep + 1)
      : { why: broken, broken: true, evidence: verdict.evidence };
  if (!unready) return true;
  if (unready.broken) {
    forfeitRest(run, plan, unready);
    return false;
  }
  // Harbor's rule: a mean is over the steps that ran, and "final" is left without a verdict.
  note(run, plan, { name: next.name, not_run: unready.why });
  if (plan.strategy === 'final') throw new TrialError('task', unready.why);
  return false;
}
