# One model in fp8 with two LoRA adapters. Point each adapter at one of yours that was trained on this model.
apiVersion: hotseat.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: smol
spec:
  model: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  quantization: fp8
  maxModelLen: 2048
  adapters:
    - name: sql
      model: hf://your-org/smol-sql-lora
      revision: main
    - name: support
      model: /var/lib/loras/support
